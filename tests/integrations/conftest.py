import os

# OpenEnv imports Gradio and FastMCP, which would report usage and look for updates.
os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")
os.environ.update(FASTAPI_OTEL_AUTO_CONFIGURE="false")
