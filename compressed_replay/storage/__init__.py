"""Where steps are kept, and how they are found, read, rewritten and saved."""
