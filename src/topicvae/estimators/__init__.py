"""The scikit-learn estimators, which connect texts, training, models and saved directories."""
