"""A folder for each task, with its records, head, loss, figures and Keras model on strings."""
