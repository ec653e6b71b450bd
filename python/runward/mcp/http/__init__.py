"""Streamable HTTP: a request passes `gate`, whose `tokens` say who it is, and reaches the SDK."""
