"""The calls to OpenSSH."""
