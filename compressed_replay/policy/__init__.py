"""What is decided as steps arrive: their codec, and what is recoded or dropped when."""
