"""Full-batch segments: a model that cannot be split as a whole runs on the full batch, and its parts are planned."""
