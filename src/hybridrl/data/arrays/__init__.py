"""Array allocation and deduplicated frame stacks."""
