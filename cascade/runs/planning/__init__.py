"""`cascade plan`: the cheapest deployments that serve a workload."""
