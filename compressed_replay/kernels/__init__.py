"""What compiled code is built from: decorators, access to bytes, entropy codes and tracks."""
