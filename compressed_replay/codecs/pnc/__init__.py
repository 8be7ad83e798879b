"""Progressive neural compression (Wang et al., 2023): clips whose bytes come in the order of their worth."""
