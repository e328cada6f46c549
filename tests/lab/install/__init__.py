"""Sets the lab up: SGLang's releases, the routers, the chart's tools and the models."""
