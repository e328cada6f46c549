# Add this after your own values file, to see what the guard would refuse before it refuses anything.
# When you can explain all of sglang_guard_would_reject_total, enforce in two upgrades:
#   1. delete the `decode` block. The fleet is protected once decode has rolled.
#   2. drop this file.
prefill:
  guard:
    mode: observe

decode:
  guard:
    mode: observe
