"""The MCP server. Importing the SDK is slow, so nothing else imports this package eagerly."""
