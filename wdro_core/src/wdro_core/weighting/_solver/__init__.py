"""The dual method and ADMM, which see rows only as blocks and losses only as aims."""
