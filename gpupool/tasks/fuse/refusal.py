"""The error for what cannot be fused. Each one names the cause and a way out."""

ON_DEVICE = "Do that outside the formula, or write the task with @gpupool.on_device."
WHERE = "Use np.where(condition, a, b), with & | ~ for and, or, not; or use @gpupool.on_device."


class CannotFuse(TypeError):
    def __init__(self, what: str, advice: str = ON_DEVICE) -> None:
        super().__init__(f"cannot fuse {what}. {advice}")
