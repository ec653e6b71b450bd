"""A seeded campaign of crashes, and a checker of what they left. See docs/testing.md."""
