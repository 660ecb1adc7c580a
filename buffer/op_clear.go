package buffer

import "github.com/replayring/replayring/internal/access"

// clearAll empties a table. The ids of rows and groups go on, and so does the largest priority.
var clearAll = &Op{
	Name: "clear", Access: Write, Right: access.Manage,
	run: func(c *Call) error {
		if c.table.index.Clear(); c.table.groups != nil {
			c.table.groups.Clear()
		}
		c.table.rate.Reset()
		c.tx.followClear(c.table)
		return c.table.rebuild()
	},
}
