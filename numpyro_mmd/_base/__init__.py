"""Types, messages and outcomes that every layer shares."""
