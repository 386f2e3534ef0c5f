"""`TopicGenerator`, the estimator of FET-LM."""
