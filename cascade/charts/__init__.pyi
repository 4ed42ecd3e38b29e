from .plan_page import cost_against_latency as cost_against_latency
from .rendering import enable_offline as enable_offline
from .result_charts import attainment as attainment
from .result_charts import ttft_distribution as ttft_distribution
from .result_charts import violations_by_length as violations_by_length
from .trace_charts import trace_overview as trace_overview
