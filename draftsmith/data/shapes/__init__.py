"""Rows and logs of any shape -> one `Conversation`."""
