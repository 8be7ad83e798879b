"""DQN recipes, remote runs, and curves of return against memory. Run ``python -m agents`` from the checkout."""
