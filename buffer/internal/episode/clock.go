package episode

import "github.com/replayring/replayring/internal/device"

// linksPerClockRead is how many links are followed between checks of the deadline. Each may miss the cache.
const linksPerClockRead = 1 << 16

// clock holds a long walk to its run's deadline. A short walk never reads the time.
type clock struct {
	work  *device.Work
	links int // followed since the last check
}

// count notes that some links are followed, and fails if that makes it look at the deadline and that has passed.
func (c *clock) count(links int) error {
	if c.links += links; c.links < linksPerClockRead {
		return nil
	}
	c.links = 0
	return c.work.CheckTime()
}
