"""What several test files share: oracles, small models, and the launcher of distributed ranks."""
