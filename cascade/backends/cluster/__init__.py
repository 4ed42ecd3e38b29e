"""The simulated cluster, without its clock: the native engine and Vidur both drive these tables."""
