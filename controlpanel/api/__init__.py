"""The JSON API. It has no rule of its own: it calls the forms and the models that the pages call."""
