"""From a request that changes something to what it would do, and the policy's verdict on that."""
