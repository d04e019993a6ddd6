"""The scikit-learn shell: arguments in, fitted attributes out."""
