"""The saved formats of a penalty and a budget. docs/checkpoints.md specifies them."""
