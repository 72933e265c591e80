"""Normal sampler for unlabelled rows."""
