"""Call the user's function on some rows, as datasets would."""
