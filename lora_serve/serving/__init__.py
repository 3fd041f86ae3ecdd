"""From a request in any protocol to the deltas of its reply. It knows no HTTP, Ray or torch.

A protocol makes a `GenerationInput` (`inputs`). `Pipeline.prepare` (`pipeline`) resolves, renders,
tokenises and admits it. The resulting `Generation` (`generation`) runs its choices on the `Service`
(`service`), and each `Choice` (`choice`) turns the engine's outputs into `Delta`s.
"""
