import { Inject, Injectable, Logger, type OnApplicationBootstrap } from '@nestjs/common';
import { Cron } from '@nestjs/schedule';
import { LockService, RunOnce } from 'nestjs-locked';
import { Database } from '../database';
import { SETTINGS, type Settings } from '../settings';

export interface Report {
  instance: string;
  at: string;
}

/** Every instance runs this code, and each job still happens on only one of them. */
@Injectable()
export class JobsService implements OnApplicationBootstrap {
  private leadership?: { isLeader: boolean };

  constructor(
    private readonly locks: LockService,
    private readonly database: Database,
    @Inject(SETTINGS) private readonly settings: Settings,
  ) {}

  /** Stop the leader, and another instance takes over. */
  onApplicationBootstrap(): void {
    this.leadership = this.locks.lead('leader', async () => {
      new Logger(JobsService.name).log(`Instance ${this.settings.instance} is now the leader`);
    });
  }

  get isLeader(): boolean {
    return this.leadership?.isLeader ?? false;
  }

  @Cron('*/2 * * * * *')
  @RunOnce('report')
  async writeReport(): Promise<void> {
    const report: Report = { instance: this.settings.instance, at: new Date().toISOString() };
    await this.database.write('reports', [...(await this.reports()), report].slice(-10));
  }

  async reports(): Promise<Report[]> {
    return (await this.database.read<Report[]>('reports')) ?? [];
  }
}
