"""The immutable `Program`, and the only code that reads jaxprs."""
