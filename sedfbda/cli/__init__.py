"""The `sedfbda` command."""
