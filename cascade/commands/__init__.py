"""The command lines that start a deployment in vLLM and LMCache: read into a scenario, and written from one."""
