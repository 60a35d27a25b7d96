"""Everything that the trainer infers from a jaxpr."""
