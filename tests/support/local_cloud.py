from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalCloud(FakeMultiNodeProvider):
    """Starts nodes as processes. Unlike its parent, it lets a node type state its memory."""

    def create_node_with_resources_and_labels(self, config, tags, count, resources, labels):
        resources = {name: amount for name, amount in resources.items() if name != "memory"}
        super().create_node_with_resources_and_labels(config, tags, count, resources, labels)
