"""The policy core: the budget, the choices that spend it, and the queues that they order."""
