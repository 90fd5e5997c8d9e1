"""The JSON API. It calls the forms and the models that the pages call."""
