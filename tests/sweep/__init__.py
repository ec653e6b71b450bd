"""The crash sweep: small scenarios, once for every fault at every point. See docs/testing.md."""
