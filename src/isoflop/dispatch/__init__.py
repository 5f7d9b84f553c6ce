"""The verbs that start, watch and stop a study, on whichever launcher its config names."""
