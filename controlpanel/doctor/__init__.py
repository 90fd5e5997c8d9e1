"""`llamayard doctor`. No check changes anything, or calls any host but the panel's own database and Redis."""
