"""The drivers that play a scenario through the policy core."""
