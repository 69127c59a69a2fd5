from shunter.serving.sharded_preparer import ClusterPreparer

__all__ = ["ClusterPreparer"]
