"""A home that several hosts use at once, as on NFS or Lustre. Nothing here loads SQLAlchemy."""
