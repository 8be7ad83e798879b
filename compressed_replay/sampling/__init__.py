"""Which steps make up a batch, and their n-step returns."""
