"""Run each fix on the user's own rows before it is offered."""
