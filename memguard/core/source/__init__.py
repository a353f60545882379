"""Read the text of the user's code, and edit it."""
