"""The store and its queue, the dispatcher, the MLflow exporter and the local supervisor."""
