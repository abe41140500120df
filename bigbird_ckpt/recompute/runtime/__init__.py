"""What the rest builds on: private TensorFlow and Keras names, hooks, memory and collectives."""
