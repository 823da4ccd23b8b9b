"""Many processes as one instance: each member hands its numbers to one hub, which exports them."""
