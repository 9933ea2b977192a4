"""Why a fit failed, found by looking at its data again on the host. Only warnings use this."""
