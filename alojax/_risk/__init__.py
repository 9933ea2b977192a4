"""ALO, refits, the check of one by the other, and the `Risk` with its standard error.

Throughout, z is a row's linear prediction, and g and d are the first and second derivatives of its weighted loss there.
A *set* is the rows that are left out together: one row, a group, a fold or a neighborhood. ``fraction`` is the share of
a row's weight that leaves, which is below 1 only for repeated rows. A vector is *whitened* if it is in coordinates
where the Hessian is the identity.
"""
