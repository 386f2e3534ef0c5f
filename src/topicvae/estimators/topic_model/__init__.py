"""`TopicModel`, the estimator of dc-ETM."""
