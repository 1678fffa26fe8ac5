import { Controller, Get, Inject } from '@nestjs/common';
import { SETTINGS, type Settings } from '../settings';
import { JobsService, type Report } from './jobs.service';

@Controller('jobs')
export class JobsController {
  constructor(
    private readonly jobs: JobsService,
    @Inject(SETTINGS) private readonly settings: Settings,
  ) {}

  /** Whether this instance leads, and who ran the last ten ticks of the report. */
  @Get()
  async status(): Promise<{ instance: string; isLeader: boolean; reports: Report[] }> {
    return {
      instance: this.settings.instance,
      isLeader: this.jobs.isLeader,
      reports: await this.jobs.reports(),
    };
  }
}
